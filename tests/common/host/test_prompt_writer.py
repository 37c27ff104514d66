from deploykit.common.host.prompt_writer import PromptWriter
from tests.support import eventually


def test_the_last_line_of_a_burst_arrives_though_nothing_follows_it(tmp_path):
    with (tmp_path / "lines").open("w") as file:
        writer = PromptWriter(file)
        for number in range(100):
            writer.write(f"{number}\n")
        assert eventually(lambda: (tmp_path / "lines").read_text().endswith("98\n99\n"))
