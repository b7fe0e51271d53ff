"""PyTorch modules as gnopt networks. PyTorch is imported only when one is translated."""
