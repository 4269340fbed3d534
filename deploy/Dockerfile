# The image for Ray heads, Ray workers and the orchestrator command. From the repository root:
#   docker build --file deploy/Dockerfile --tag orchestrator .
FROM python:3.14-slim-bookworm

# compute.compile needs g++, and KubeRay's older probes need wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

# No virtual environment: KubeRay may start Ray from a login shell, which resets PATH.
# Dependencies are installed first, so that a code change reuses the layer with PyTorch.
WORKDIR /usr/src/orchestrator
COPY pyproject.toml constraints.txt ./
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt setuptools

COPY README.md ./
COPY conf conf
COPY orchestrator orchestrator
RUN pip install --no-cache-dir --no-deps --no-build-isolation . \
    && pip check \
    && rm -rf build orchestrator.egg-info \
    && useradd --uid 1000 --create-home ray

# Kubernetes can verify runAsNonRoot only for a numeric user id.
USER 1000:1000
WORKDIR /home/ray
ENV HOME=/home/ray \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=file:///dev/null
# Without this file, Ray queries each cloud's metadata service, even with usage statistics off.
RUN echo '{}' > ray_bootstrap_config.yaml

ENTRYPOINT ["orchestrator"]
CMD ["--help"]
