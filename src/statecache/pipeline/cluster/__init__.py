"""`encode --ray`: the model work, on the actors of a Ray cluster. The driver alone writes."""
