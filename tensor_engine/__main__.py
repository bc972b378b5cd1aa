"""``python -m tensor_engine`` is the ``tensor-engine`` command."""

from tensor_engine.cli import main

if __name__ == "__main__":
    main()
