from tests.pipelines.cloud.fixtures import no_network, service, store

__all__ = ["no_network", "service", "store"]
