import subprocess
import sys

from rig.processes import ROOT

LOOKING_ON = """
import gc, os, random, threading, time
from perdure.hosting.stacks import stacks_of

async def awaiting(depth):
    await awaiting(depth - 1) if depth else time.sleep(0.00001)

def calling(depth):
    calling(depth - 1) if depth else time.sleep(0.00001)

def busy():
    while True:
        next(awaiting(random.randrange(40)).__await__(), None)
        calling(random.randrange(40))
        [[None] * random.randrange(30) for _ in range(50)]
        time.sleep(0.00001)

def as_a_finalizer_may(*_):
    if threading.current_thread() is threading.main_thread():
        time.sleep(0.0002)

(thread := threading.Thread(target=busy, daemon=True)).start()
while "busy" not in [it.function for it in stacks_of(thread.ident)[0]]:
    pass
gc.callbacks.append(as_a_finalizer_may)
for look in range(2000):
    gc.set_threshold(1 + look % 30)
    time.sleep(0.0001)
    assert "busy" in [it.function for it in stacks_of(thread.ident)[0]]
assert gc.isenabled()
os._exit(0)
"""


def test_a_running_threads_stack_is_read_whole_whenever_garbage_is_due():
    ended = subprocess.run([sys.executable, "-c", LOOKING_ON], cwd=ROOT, capture_output=True, text=True, timeout=100)

    assert (ended.returncode, ended.stderr) == (0, "")
