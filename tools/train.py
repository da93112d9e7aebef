"""The same as `mmext train`, under the name that mmdet's users know."""

import sys

from mmext.cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
