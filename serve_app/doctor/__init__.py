"""The checks behind `tagserve doctor`."""
