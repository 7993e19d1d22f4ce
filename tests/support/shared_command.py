"""Run under a launcher: a `vlp` command that says, whenever it takes its share of the work, among how many ranks."""

import sys
from unittest import mock

from vlp import ranks
from vlp.cli import main


def announced(count, own_share=ranks.own_share):
    print(f"shared by {ranks.count()} ranks", file=sys.stderr)
    return own_share(count)


if __name__ == "__main__":
    with mock.patch.object(ranks, "own_share", announced):
        main(sys.argv[1:])
