"""Where models fit on the hardware. Imports no Ray."""
