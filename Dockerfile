FROM python:3.11-slim-bookworm

WORKDIR /src
COPY requirements.lock .
COPY pyproject.toml README.md ./
COPY perdure perdure
COPY shared shared
COPY services services
COPY examples examples
# The lock is a constraint here, so the image gets the tested versions without the development tools.
RUN pip install --no-cache-dir --constraint requirements.lock ".[mcp]" \
    && useradd --uid 10001 perdure \
    && install -d -o perdure /data

WORKDIR /app
COPY examples examples
USER perdure
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["perdure"]
