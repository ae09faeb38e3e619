"""Bitmap indexes: sets of numbered items as the bits of one integer, so that thousands are tested in one operation."""
