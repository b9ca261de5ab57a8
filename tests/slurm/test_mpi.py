"""An all-reduce across two nodes, with Debian's Open MPI and MPICH."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import remuda_cluster

TIMEOUT_S = 180
PROGRAM = r"""
#include <mpi.h>
#include <stdio.h>

int main(int count, char **words) {
    int rank, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (count > 1 && rank == 3) MPI_Abort(MPI_COMM_WORLD, 5);
    int own = rank + 1;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("sum %d\n", sum);
    return MPI_Finalize();
}
"""


class Mpi(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        root = Path(cls.enterClassContext(tempfile.TemporaryDirectory(prefix="remuda-mpi-")))
        root.chmod(0o755)
        binary = Path(os.environ["REMUDA_BINARY"]).resolve()
        cls.variables = cls.enterClassContext(remuda_cluster.running(root / "remuda", binary))
        cls.directory = root / "remuda/work"
        (cls.directory / "sum.c").write_text(PROGRAM)
        for library in ["openmpi", "mpich"]:
            compile_it = [f"mpicc.{library}", "sum.c", "-o", library]
            subprocess.run(compile_it, cwd=cls.directory, check=True)

    def run_script(self, command: str) -> tuple[int, str]:
        sbatch = ["sbatch", "-QW", "-N2", "--ntasks-per-node=2", "-o", "out", "--wrap", command]
        done = subprocess.run(sbatch, cwd=self.directory, env=self.variables, timeout=TIMEOUT_S)
        return done.returncode, (self.directory / "out").read_text()

    def test_four_ranks_get_the_sum(self) -> None:
        for command in [
            "mpirun.openmpi --allow-run-as-root ./openmpi",
            "mpiexec.mpich ./mpich",
            "srun ./mpich",
            "srun -m cyclic ./mpich",
        ]:
            with self.subTest(command):
                code, output = self.run_script(command)
                sums = [line.split()[1] for line in output.splitlines() if line.startswith("sum")]
                self.assertEqual((code, sums), (0, ["10"] * 4), output)

    def test_an_abort_ends_every_rank(self) -> None:
        code, output = self.run_script("srun ./mpich abort")
        self.assertNotEqual(code, 0, output)

    def test_open_mpi_under_srun_fails_and_does_not_run_alone(self) -> None:
        code, output = self.run_script("srun ./openmpi")
        self.assertNotEqual(code, 0, output)
        self.assertNotIn("sum", output.split())
