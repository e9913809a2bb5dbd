import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first, where the user's own random.py or yaml.py would be imported.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]
    from sweepgrad.cli import main

    sys.exit(main())
