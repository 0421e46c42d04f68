import os
import signal
import sys
import traceback

if __name__ == "__main__":  # the processes that TensorRT-LLM's `LLM` spawns import this module again
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a launcher ends the others so; their tracebacks would bury the cause
    try:
        from pipeline.worker.rank import await_rendezvous, main

        if arguments := sys.argv[1:] or await_rendezvous():
            main(*arguments)
    except Exception as error:  # before there was a driver to tell
        traceback.print_exception(error, limit=0 if isinstance(error, ConnectionError) else None, chain=False)
        sys.stderr.flush()
        # MPICH's launchers overlook a rank that merely exits before MPI starts, and leave the others waiting for it.
        os.kill(os.getpid(), signal.SIGKILL)
