"""The command line, for a job that is as long as a test needs, and uses no processor meanwhile.

On the hosts in HELD_HOSTS, the second iteration of a training lasts until the job is warned, and a store's
writer stalls after two blocks. A rank that has got there leaves a note with its process id. Every rank
also keeps a tally of the iterations or blocks that it finishes, over all the job's runs.
"""

import itertools
import os
import socket
import sys
import threading
import time
from pathlib import Path

from gnopt.cli import commands, interruption
from gnopt.cli.main import main
from gnopt.matrices.store import writer

NOTES = Path(os.environ["HELD_NOTES"])
JOB_AND_RANK = f"{os.environ['SLURM_JOB_ID']}-{os.environ['SLURM_PROCID']}"
OWN_NOTE = f"held-{JOB_AND_RANK}"

writer.BLOCK_BYTES = (1 << 19, 1 << 19)  # So that a small store has several blocks for each rank.

# A run that was warned before it got so far has left no note, and does not count.
is_held_run = len(list(NOTES.glob(f"{OWN_NOTE}-*"))) < int(os.environ["HELD_RUNS"])
is_held = is_held_run and socket.gethostname() in os.environ["HELD_HOSTS"].split()


def held_up(step):
    calls = itertools.count()
    in_turn = threading.Lock()  # Threads write the blocks, and the note must follow two whole ones.

    def wrapped(*arguments):
        with in_turn:
            if is_held and next(calls) == 2:
                (NOTES / f"{OWN_NOTE}-{os.getpid()}").touch()
                while not interruption.stop_requested():
                    time.sleep(0.1)
            result = step(*arguments)
            with open(NOTES / f"tally-{JOB_AND_RANK}", "a") as tally:
                tally.write("|")
            return result

    return wrapped


commands.stop_requested = held_up(commands.stop_requested)
writer._PanelWriter.write_block = held_up(writer._PanelWriter.write_block)
sys.exit(main())
