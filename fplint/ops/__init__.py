"""What all of fplint needs to know about torch's ops, with one of each shared mechanism."""
