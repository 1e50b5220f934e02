# Not the slim image: pyjpegls is built from source.
FROM python:3.14-trixie AS build
RUN python -m venv /opt/antrum
ENV PATH=/opt/antrum/bin:$PATH
# The CPU builds first, or pip would take PyPI's, which bring several GB of CUDA.
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu \
    torch==2.15.0 torchvision==0.29.2
COPY . /src
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[postgresql]"

FROM python:3.14-slim-trixie
RUN useradd --uid 10001 --create-home antrum \
    && install -d -o antrum -m 700 /var/lib/antrum
COPY --from=build /opt/antrum /opt/antrum
ENV PATH=/opt/antrum/bin:$PATH ANTRUM_CONFIG=/etc/antrum/antrum.toml
USER 10001
WORKDIR /var/lib/antrum
VOLUME /var/lib/antrum
EXPOSE 11112 8080
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=5)"]
ENTRYPOINT ["antrum"]
CMD ["serve"]
