"""kronfluence: a folder of safetensors files with sums by module, and their counts."""

from collections.abc import Iterator

from kfac_cli.choices import DampingMode
from kfac_cli.io.contents import Contents, Unreadable
from kfac_cli.io.layouts.match import Layout, Match, by_root, per_sample
from kfac_cli.text import join

LAYOUT = Layout("kronfluence", "each sum divided by its count", DampingMode.EXACT)
SIDES = {"activation": "A", "gradient": "G"}
MARKERS = r"(num_)?(activation|gradient)_(covariance|eigenvectors)(_processed)?(_data_partition.*)?"
MISSING = (
    "the file is missing. Restore it; if the run was partitioned, let kronfluence aggregate the "
    "partitions. --raw shows the arrays as stored."
)


def find(contents: Contents) -> Iterator[Match]:
    files = [name for name, extension in contents.files.items() if extension == ".safetensors"]
    sums = by_root(r"(activation|gradient)_covariance/(?P<module>.+)", contents.arrays)
    for root in by_root(MARKERS, files):
        match = Match(LAYOUT, root)
        modules = {key["module"] for key in sums.get(root, [])}
        for side, letter in SIDES.items():
            sum_file = join(root, f"{side}_covariance")
            count_file = join(root, f"num_{side}_covariance_processed")
            # A file that could not be listed stands under its own name.
            broken = contents.arrays.get(sum_file)
            why = "the module is missing from it." if sum_file in contents.files else MISSING
            why = broken.reason if isinstance(broken, Unreadable) else why
            # With no readable file there is no module to name, and the error goes under A and G.
            for module in modules or {""}:
                stored, counted = join(sum_file, module), join(count_file, module)
                absent = Unreadable(f"{sum_file}.safetensors: {why}")
                count = contents.arrays.get(counted, contents.arrays.get(count_file))
                total = contents.arrays.get(stored, absent) if module else absent
                factor = per_sample(total, count, f"{count_file}.safetensors")
                match.add(join(module, letter), factor, stored, counted, sum_file)
        yield match
