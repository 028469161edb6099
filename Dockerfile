# For TPU VMs:             docker build -t jetstream_pt .
# For CPUs:                docker build -t jetstream_pt --build-arg PINS=cpu --build-arg EXTRAS= .
# For deploy/kuberay.yaml: docker build -t jetstream_pt --build-arg EXTRAS=tpu,ray .
FROM python:3.12-bookworm AS build
ARG PINS=tpu
ARG EXTRAS=tpu
COPY . /source
RUN python -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir -c "/source/deps/${PINS}.txt" "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.12-slim-bookworm
# KubeRay's probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -r /var/lib/apt/lists \
    && useradd --create-home --uid 1000 jetstream
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
USER 1000
WORKDIR /home/jetstream
EXPOSE 8000 9000
ENTRYPOINT ["jpt"]
CMD ["serve", "--model_id=HuggingFaceTB/SmolLM2-360M-Instruct", "--host=0.0.0.0"]
