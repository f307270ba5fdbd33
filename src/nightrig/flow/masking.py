from nightrig.masking import Mask

__all__ = ["Mask"]
