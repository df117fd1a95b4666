# syntax=docker/dockerfile:1
FROM python:3.11-slim-bookworm

WORKDIR /src
COPY requirements.lock pyproject.toml README.md compose.yaml Dockerfile ./
COPY perdure perdure
COPY shared shared
COPY services services
COPY examples examples
COPY deploy deploy
# The lock is a constraint here, so the image gets the tested versions without the development tools.
RUN pip install --no-cache-dir --constraint requirements.lock ".[mcp,openai,otel,websocket]" \
    && useradd --uid 10001 perdure \
    && install -d -o perdure /data

# `app` is a further build context: the folder with app.py, and perhaps requirements.txt.
WORKDIR /app
COPY --from=app --chown=perdure . .
RUN if [ -f requirements.txt ]; then pip install --no-cache-dir -r requirements.txt; fi
USER perdure
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["perdure"]
