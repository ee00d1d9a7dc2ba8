"""`tagserve export`: captures as a training set."""
