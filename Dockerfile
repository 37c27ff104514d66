# Serves the bundle that is mounted at /bundle, on a CPU. docs/serving.md has the commands.
FROM python:3.13-slim AS build
COPY . /source
RUN python /source/requirements/install_serving.py /opt/deploykit

FROM python:3.13-slim
COPY --from=build /opt/deploykit /opt/deploykit
RUN useradd --create-home --uid 10001 deploykit
USER 10001
ENV PATH=/opt/deploykit/bin:$PATH DEPLOYKIT_BUNDLE=/bundle
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health/ready', timeout=5)"]
ENTRYPOINT ["deploykit", "serve", "--host", "0.0.0.0"]
