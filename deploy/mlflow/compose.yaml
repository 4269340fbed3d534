# A team's MLflow server. docs/deploy.md has the steps and the settings, which go in .env.
name: mlflow

services:
  mlflow:
    build:
      context: ../..
      dockerfile: deploy/mlflow/Dockerfile
    restart: unless-stopped
    depends_on:
      database:
        condition: service_healthy
    environment:
      MLFLOW_ARTIFACTS_DESTINATION: ${MLFLOW_ARTIFACTS_DESTINATION:?set it to s3://BUCKET/PREFIX}
      MLFLOW_HOST: 0.0.0.0  # inside the container
      PGHOST: database
      # Passed through only if they are set.
      AWS_ACCESS_KEY_ID:
      AWS_DEFAULT_REGION:
      AWS_ENDPOINT_URL:
      AWS_SECRET_ACCESS_KEY:
      AWS_SESSION_TOKEN:
      MLFLOW_WORKERS:
      PUBLIC_HOST:
    secrets: [admin_password, database_password, signing_key]
    ports:
      # Passwords cross this port in clear text, so other hosts must use a TLS proxy.
      - 127.0.0.1:${LOCAL_PORT:-5000}:5000
    networks: [default, database]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request; urllib.request.urlopen("http://127.0.0.1:5000/health")
      interval: 10s
      start_period: 2m

  database:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_DB: mlflow
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD_FILE: /run/secrets/database_password
    secrets: [database_password]
    volumes: [database:/var/lib/postgresql/data]
    networks: [database]
    healthcheck:
      # Over TCP, because a temporary server listens on the Unix socket during initialization.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
      start_period: 1m

networks:
  database:
    internal: true

volumes:
  database:

secrets:
  admin_password:
    file: secrets/admin_password
  database_password:
    file: secrets/database_password
  signing_key:
    file: secrets/signing_key
