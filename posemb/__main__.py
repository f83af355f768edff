import sys

from posemb.cli.main import main

sys.exit(main())
