"""The package definition. Dataflow ships this file to its workers, so it stands alone."""

from setuptools import find_packages, setup

PACKAGES = ["accounting", "pipelines", "trainer", "usertune"]

setup(
    name="usertune",
    version="0.1.0",
    description="Fine-tune language models with user-level differential privacy",
    python_requires=">=3.11,<3.13",
    packages=find_packages(include=[*PACKAGES, *(f"{name}.*" for name in PACKAGES)]),
    package_data={"": ["py.typed", "*.jinja"]},
    entry_points={"console_scripts": ["usertune = usertune.cli:main"]},
    # A package is pinned exactly if its version can change a dataset's bytes. Unicode's tables can too, but they come
    # with Python: 3.11 has Unicode 14, and 3.12 has 15.
    install_requires=[
        "apache-beam>=2.78,<2.79",  # pipelines/runners/local_workers.py relies on its internals
        "apsw>=3.46",
        "backports.zstd>=1.0",
        "cryptography>=42",
        "dp-accounting>=0.6,<0.7",
        "flax>=0.12.8,<0.13",
        "filelock>=3",  # JAX needs it to bound its compilation cache
        "fsspec>=2025.3",
        "google-crc32c>=1.5",
        "grpcio>=1.71",
        "huggingface-hub>=2.8,<3",  # `fetch` uses its HTTP client, which changes between major versions
        "jax>=0.10.2,<0.12.2",  # Flax 0.12.12 imports a name that 0.12.2 removed
        "jinja2>=3.1.6",
        "matplotlib>=3.9",
        "numpy>=2",
        "openpyxl==3.1.5",  # it turns a workbook's cells into the ids, dates and text that are stored
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12",
        "packaging>=24",
        "protobuf>=5",
        "publicsuffixlist==1.1.2.20261218",  # its data decides who is one user
        "py7zr>=1.1",
        "pyarrow==25.0.1",  # it turns Parquet's values into the ids, dates and text that are stored
        "pydantic>=2.12,<3",
        "python-dateutil==2.9.0.post0",  # its parser decides each record's date
        "rensa==0.5.0",  # its MinHash signatures decide which documents `decontaminate` removes
        "ruamel.yaml>=0.18",
        "safetensors>=0.5",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "selectolax==1.0.2",  # its HTML parser decides the text of posts and mail
        "sentencex==1.0.32",  # its rules decide where sentences end
        "threadpoolctl>=3.1",
        "tokenizers==0.23.3",  # its trainer decides the files that `vocab` writes
        "tqdm>=4.66",
        "universal-pathlib>=0.3.11",
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "gcp": ["apache-beam[gcp]", "build", "gcsfs", "google-api-core>=2", "google-auth>=2", "setuptools>=69"],
        "seqio": [
            "importlib-resources",  # TFDS imports it without declaring it
            "seqio>=0.0.20",
            "sentencepiece==0.2.1",  # later ones need a newer protobuf than Beam allows
            "tensorflow",
            "tensorflow-datasets",
            # What t5 imports. It is itself installed apart: see requirements/no-deps.txt.
            "babel",
            "gin-config",
            "rouge-score>=0.1.2",
            "sacrebleu>=2",  # earlier ones need the same number of references for every prompt
        ],
    },
)
