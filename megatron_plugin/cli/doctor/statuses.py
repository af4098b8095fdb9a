"""What the doctor can find of a trainer."""

ABSENT = "not installed"
FITS = "fits"
FITS_IN_PART = "fits in part"
UNFIT = "does not fit"
NO_IMPORT = "does not import"
CRASHES = "crashes"
HANGS = "hangs"
