"""Load models from the Hugging Face Hub, or from a folder in its layout, through Transformers."""
