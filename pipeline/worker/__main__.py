import gc
import os
import signal
import sys

from pipeline.launch import startup_error

if __name__ == "__main__":  # the processes that TensorRT-LLM's `LLM` spawns import this module again
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a launcher ends the others so; their tracebacks would bury the cause
    try:
        gc.set_threshold(50_000)  # imports make many objects and little garbage
        from pipeline.worker.start import start

        start(sys.argv[1:])
    except Exception as error:  # before there was a driver to tell
        startup_error.say(error)
        # MPICH's launchers overlook a rank that merely exits before MPI starts, and leave the others waiting for it.
        os.kill(os.getpid(), signal.SIGKILL)
