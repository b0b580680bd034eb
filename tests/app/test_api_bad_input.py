import os
import subprocess
import sys

# In a process of its own, since only one without other threads forks.
PROGRAM = """
import ctypes, time, torch, hotloop

def crashes(x):
    if torch.compiler.is_exporting():
        ctypes.string_at(0)
    return 2 * x

def hangs(x):
    time.sleep(600)

x, options = torch.rand(4), {"memory": "off", "compile_baseline": False}
for function, out in [(crashes, "out"), (lambda x: 2 * x, "a file")]:
    try:
        hotloop.optimize(function, [x], out=out, **options)
    except hotloop.TaskError as error:
        print(error)
result = hotloop.optimize(hangs, [x], max_time=0.1, **options)
print(result.status, result.stop_reason, result.module is hangs)
"""


def test_a_crash_a_hang_and_a_bad_folder_leave_the_callers_process_alive(tmp_path):
    (tmp_path / "a file").touch()
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, env=environment, timeout=300)
    assert run.returncode == 0, run.stderr
    crashed, unwritable, late = run.stdout.splitlines()
    assert crashed.startswith("crashes: the task's process died of signal 11 (Segmentation fault)")
    assert "a file: " in unwritable
    assert late == "kept_baseline max_time True"
