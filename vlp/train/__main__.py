"""`accelerate launch -m vlp.train RECIPE [key=value ...]`"""

import sys

from vlp.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
