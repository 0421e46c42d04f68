"""Starts a rank, and makes sure that an error during its imports ends the whole job."""

import gc
import os
import signal
import sys

from pipeline.launch import startup_error

if __name__ == "__main__":  # the processes that TensorRT-LLM's `LLM` spawns import this module again
    # A launcher ends the surviving ranks with SIGINT, and their tracebacks would hide the cause.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        gc.set_threshold(50_000)  # imports make many objects and little garbage
        from pipeline.worker.start import start_rank

        start_rank(sys.argv[1:])
    except Exception as error:  # the rank has no link to the driver yet
        startup_error.print_error(error)
        # MPICH's launchers overlook a rank that merely exits before MPI starts, and leave the others waiting for it.
        os.kill(os.getpid(), signal.SIGKILL)
