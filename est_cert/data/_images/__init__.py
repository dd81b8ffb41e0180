"""Users' images: finding, decoding and resizing them."""
