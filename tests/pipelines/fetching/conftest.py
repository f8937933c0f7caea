from tests.pipelines.cloud.fixtures import no_network, publisher, store

__all__ = ["no_network", "publisher", "store"]
