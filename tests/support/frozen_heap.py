"""A fork server imports this last, or each child would copy the whole heap, by collecting it."""

import gc

gc.freeze()
