FROM python:3.12-slim
COPY pyproject.toml README.md /build/
COPY ismstream /build/ismstream
RUN pip install --no-cache-dir /build && rm -r /build && useradd --create-home ismstream
USER ismstream
WORKDIR /home/ismstream
ENTRYPOINT ["ismstream"]
CMD ["run"]
