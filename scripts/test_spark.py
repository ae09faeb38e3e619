#!/usr/bin/env python3
"""Set everything up, then run the tests that need the real Spark. It is 460 MB, so only this command installs it.

Arguments go to pytest.
"""

import os
import sys

from bootstrap import PROJECT
from prepare import passes, prepare

SPARK = "pyspark==4.3.0"


def main() -> None:
    prepare({"java": "default-jre-headless"})
    target = PROJECT / ".tools" / SPARK.replace("==", "-")
    if not target.exists() and not passes(["python", "-m", "pip", "install", "--no-deps", f"--target={target}", SPARK]):
        sys.exit(1)
    os.environ["SPARK_HOME"] = str(target / "pyspark")
    sys.exit(not passes(["pytest", "tests/spark", "--timeout=600", "-ra", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
