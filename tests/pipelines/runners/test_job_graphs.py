"""Builds each pipeline's Dataflow job, as DataflowRunner would submit it, with no credentials and no service."""

import io
import tarfile
from pathlib import Path
from unittest import mock

import pytest
from apache_beam.portability import common_urns
from apache_beam.portability.api import beam_runner_api_pb2 as api
from apache_beam.runners.dataflow.internal import apiclient
from apache_beam.runners.pipeline_context import PipelineContext
from upath import UPath

from pipelines.dataset import DataError
from pipelines.sources import SOURCES
from tests.dataflow_service import PLACE
from tests.pipelines.runners import jobs

DRY_RUN = [*PLACE, "--dry_run=true", "--experiments=disable_logging_submission_environment"]
GROUP = common_urns.primitives.GROUP_BY_KEY.urn


@pytest.fixture
def graph_of(store):
    def build(name, *options):
        with (
            mock.patch.object(apiclient, "Job", wraps=apiclient.Job) as job,
            pytest.raises(DataError, match="The job graph was built"),
        ):
            jobs.run(name, UPath("gs://bucket/job"), [*DRY_RUN, *options])
        assert store.names("job/out") == []
        return job.call_args.args[1]

    return build


def test_there_is_a_job_for_every_pipeline():
    assert sorted(jobs.NAMES) == sorted([*SOURCES, "turns", "decontaminate"])


def steps_before(step, steps):
    """The steps that feed `step`, back to the nearest groupings. Dataflow may fuse these into one."""
    for earlier in steps:
        if set(earlier.outputs.values()) & set(step.inputs.values()):
            yield earlier
            if earlier.spec.urn != GROUP:
                yield from steps_before(earlier, steps)


def side_inputs(step):
    if step.spec.urn != common_urns.primitives.PAR_DO.urn:
        return []
    return [step.inputs[name] for name in api.ParDoPayload.FromString(step.spec.payload).side_inputs]


@pytest.mark.parametrize("name", jobs.NAMES)
def test_the_graph_is_a_batch_job_that_gathers_the_data_nowhere(graph_of, name):
    graph = graph_of(name, "--sdk_container_image=example/usertune")  # which spares building the package
    parts = graph.components
    steps = [step for step in parts.transforms.values() if not step.subtransforms]
    assert {collection.is_bounded for collection in parts.pcollections.values()} == {api.IsBounded.BOUNDED}

    [read] = [step for step in steps if step.unique_name.endswith("/Read")]
    assert GROUP in {step.spec.urn for step in steps_before(read, steps)}

    # Dataflow groups by the encoded key, so equal keys with two encodings would split a user in two.
    coders = PipelineContext(parts).coders
    grouped = [collection for step in steps if step.spec.urn == GROUP for collection in step.inputs.values()]
    assert len(grouped) >= 2
    for collection in grouped:
        assert coders[parts.pcollections[collection].coder_id].key_coder().is_deterministic()

    # Every worker loads a side input whole, and one worker ends a global combine. Only counts may go there.
    assert all("/Add up" in step.unique_name for step in steps if step.unique_name.endswith("/KeyWithVoid"))
    producers = {collection: step for step in steps for collection in step.outputs.values()}
    sides = [producers[collection] for step in steps for collection in side_inputs(step)]
    assert sides
    for side in sides:
        assert all("/Add up" in producers[collection].unique_name for collection in side.inputs.values())


def test_workers_are_sent_the_code_and_the_pins_and_nothing_else(graph_of):
    [environment] = graph_of("table").components.environments.values()
    paths = [Path(api.ArtifactFilePayload.FromString(file.type_payload).path) for file in environment.dependencies]
    pins, package = (path.read_bytes() for path in sorted(paths, key=lambda path: path.suffix == ".gz"))
    assert b"\ngcsfs==" in pins
    with tarfile.open(fileobj=io.BytesIO(package)) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    root = Path(__file__).parents[3]
    assert shipped >= {"setup.py", *(str(file.relative_to(root)) for file in root.glob("pipelines/**/*.py"))}
    assert not {name.split("/")[0] for name in shipped} & {"data", "runs", ".venv", ".git"}
