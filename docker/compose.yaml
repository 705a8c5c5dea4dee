# docker compose -f docker/compose.yaml up --detach --build
# docker compose -f docker/compose.yaml exec pipeline eagle3pipe train +model=kimi_k25 --detach
name: eagle3pipe

x-image: &image
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true  # detached processes need a parent that reaps them
  restart: unless-stopped

services:
  prefect:
    <<: *image
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    ports:
      - 127.0.0.1:4200:4200
    environment:
      PREFECT_HOME: /prefect
      PREFECT_SERVER_API_AUTH_STRING: &password ${PREFECT_API_AUTH_STRING:?write it to docker/.env, as docs/docker.md shows}
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api  # as the browser reaches it
      PREFECT_SERVER_CORS_ALLOWED_ORIGINS: http://127.0.0.1:4200,http://localhost:4200
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
    volumes:
      - prefect:/prefect
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 10s
      start_period: 3m

  # Only sleeps. Runs are started in it with `exec`, so that the engine survives their end.
  pipeline:
    <<: *image
    depends_on:
      prefect:
        condition: service_healthy
    environment:
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: *password
      PREFECT_UI_URL: http://127.0.0.1:4200
      HF_HOME: /huggingface
      # Passed on from your shell, if set there.
      HF_TOKEN:
      WANDB_API_KEY:
    volumes:
      - ${EAGLE3PIPE_WORKSPACE:?set it to a folder with 3 TB free, for runs and your data}:/workspace
      - ${HF_HOME:-~/.cache/huggingface}:/huggingface
      - state:/state
      - kernels:/root/.cache
    shm_size: 32gb  # 16 GB for the hand-over of states, the rest for NCCL and vLLM
    ulimits:
      memlock: -1  # states leave the GPUs through pinned memory
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  prefect:
  state:
  kernels:
