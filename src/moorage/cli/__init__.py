"""Arguments and printing."""

import atexit
import gc

# The collector's last walks over all that was imported would be a tenth of a short command's time.
atexit.register(gc.freeze)
