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
    install_requires=[
        "apache-beam>=2.70,<3",
        "apsw>=3.46",
        "cryptography>=42",
        "dp-accounting>=0.6,<0.7",
        "flax>=0.12.8,<0.13",
        "filelock>=3",  # JAX needs it to bound its compilation cache
        "fsspec>=2025.3",
        "google-crc32c>=1.5",
        "huggingface-hub>=1.0",
        "jax>=0.10.2,<0.12.2",  # Flax 0.12.12 imports a name that 0.12.2 removed
        "jinja2>=3.1",
        "matplotlib>=3.9",
        "numpy>=2",
        "optax>=0.2.9",
        "orbax-checkpoint>=0.12",
        "packaging>=24",
        "protobuf>=5",
        "publicsuffixlist==1.1.2.20261218",  # its data decides who is one user
        "py7zr>=1.1",
        "pyarrow>=16",
        "pydantic>=2.9,<3",
        "rensa>=0.5,<0.6",  # its MinHash signatures change between minor versions
        "requests>=2.32",
        "ruamel.yaml>=0.18",
        "safetensors>=0.5",
        "scipy>=1.13",
        "selectolax>=0.3.27",
        "sentencex==1.0.32",  # its rules decide the bytes of a dataset
        "tokenizers>=0.22,<1",  # 1.0 has another API
        "tqdm>=4.66",
        "universal-pathlib>=0.3",
        "urllib3>=2",
    ],
    extras_require={
        "cuda": ["jax[cuda13]"],
        "tpu": ["jax[tpu]"],
        "gcp": ["apache-beam[gcp]", "build", "gcsfs", "setuptools>=69"],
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
            "scikit-learn",
        ],
    },
)
