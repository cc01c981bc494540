from tests.interpreters import run_script


def test_a_forked_child_can_collect_a_program_that_has_run():
    run_script("""
        import gc, os, signal
        import opweave as torch

        torch.set_num_threads(2)
        program = torch.onnx.export(torch.nn.Linear(2, 2), (torch.ones(2),))
        program(torch.ones(2))
        if not (child := os.fork()):
            signal.alarm(20)
            del program
            gc.collect()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    """)
