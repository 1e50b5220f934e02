# Antrum with Orthanc and PostgreSQL. See docs/operation.md.
name: antrum

services:
  antrum:
    build: ../..
    restart: unless-stopped
    init: true
    stop_grace_period: 15s
    depends_on:
      postgres:
        condition: service_healthy
    environment:
      PGPASSWORD: ${DATABASE_PASSWORD:?set it in .env}
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./antrum.toml:/etc/antrum/antrum.toml:ro
      - antrum:/var/lib/antrum

  orthanc:
    image: orthancteam/orthanc
    restart: unless-stopped
    environment:
      DICOM_WEB_PLUGIN_ENABLED: "true"
      ORTHANC__REGISTERED_USERS: '{"admin": "${ORTHANC_PASSWORD:?set it in .env}"}'
      ORTHANC__DICOM_MODALITIES: '{"antrum": {"AET": "ANTRUM", "Host": "antrum", "Port": 11112}}'
      ORTHANC__LUA_SCRIPTS: '["/etc/route-to-antrum.lua"]'
    ports:
      - 127.0.0.1:4242:4242
      - 127.0.0.1:8042:8042
    volumes:
      - ../orthanc/route-to-antrum.lua:/etc/route-to-antrum.lua:ro
      - orthanc:/var/lib/orthanc/db

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: antrum
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?set it in .env}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, antrum]
      interval: 5s
    volumes:
      - postgres:/var/lib/postgresql/data

volumes:
  antrum:
  orthanc:
  postgres:
