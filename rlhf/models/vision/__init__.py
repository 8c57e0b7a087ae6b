"""How a vision-language model sees an image: its processor, its tower, and the image's rows in a forward pass."""
