"""Load models from the Hugging Face Hub, or from a folder in its layout, through Transformers."""

from fplint.targets.hub.model import hub_subject

__all__ = ["hub_subject"]
