#   docker build -t msi-fill .
#   docker run --rm --user "$(id -u):$(id -g)" -v "$PWD:/data" msi-fill scene.tif --history past.tif
# For the papers' methods, build with --build-arg EXTRAS=papers or diffusion, and run with --gpus all.
FROM python:3.12-slim

# rasterio's wheel needs libexpat, which the slim image leaves out.
RUN apt-get update && apt-get install -y --no-install-recommends libexpat1 && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /src/
COPY msi_fill /src/msi_fill
RUN pip install --no-cache-dir "/src${EXTRAS:+[$EXTRAS]}" && rm -rf /src

# Libraries keep their caches in a home folder, and PyTorch asks for the user's name; --user gives neither.
ENV HOME=/tmp USER=msi-fill
USER 1000:1000
WORKDIR /data
ENTRYPOINT ["msi-fill"]
