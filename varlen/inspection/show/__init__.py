"""`show`: a batch as a table or a picture."""
