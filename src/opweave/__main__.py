"""`python -m opweave`."""

from opweave.cli import main

if __name__ == "__main__":
    main()
