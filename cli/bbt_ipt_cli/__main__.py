"""What only a process of our own may change, and then the commands."""

import atexit
import gc

from bbt_ipt.core import watchdog
from bbt_ipt_cli.main import main


def start() -> None:
    # Importing torch makes a million objects that never die, and Python would sweep them again and again, and at exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    watchdog.allow_in_this_process()
    main(prog_name="bbt-ipt")


if __name__ == "__main__":
    start()
