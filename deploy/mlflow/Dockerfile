# Built by compose.yaml, with the repository's root as its context.
FROM python:3.14-slim-bookworm

WORKDIR /opt/mlflow
COPY constraints.txt deploy/mlflow/requirements.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt \
    && useradd --uid 1000 --create-home mlflow
COPY deploy/mlflow/auth.ini deploy/mlflow/start ./

USER 1000:1000
WORKDIR /home/mlflow
ENTRYPOINT ["/opt/mlflow/start"]
