"""What Python, torch and the training frameworks do when they are called, as far as the rules care."""
