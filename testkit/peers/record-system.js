// A patient record system on loopback, from Medplum's HL7 and FHIR libraries.
// Usage: node record-system.js HTTP_PORT MLLP_PORT MLLP_TLS_PORT CERTIFICATE KEY CA
import { readFileSync } from 'node:fs';
import http from 'node:http';
import net from 'node:net';
import { json } from 'node:stream/consumers';
import tls from 'node:tls';
import * as core from '@medplum/core';
import { readJson } from '@medplum/definitions';
import { FhirRouter, makeSimpleRequest, MemoryRepository } from '@medplum/fhir-router';
import { Hl7Connection } from '@medplum/hl7';
import Ajv from 'ajv';
import fhirPackage from 'fhir';

const [httpPort, mllpPort, tlsPort] = process.argv.slice(2, 5).map(Number);
const [cert, key, ca] = process.argv.slice(5).map((path) => readFileSync(path));

core.indexStructureDefinitionBundle(readJson('fhir/r4/profiles-types.json'));
core.indexStructureDefinitionBundle(readJson('fhir/r4/profiles-resources.json'));
core.indexSearchParameterBundle(readJson('fhir/r4/search-parameters.json'));
const { definitions } = readJson('fhir/r4/fhir.schema.json');
// Only the resource types in use are compiled, because all of them take many seconds.
const resourceTypes = ['Bundle', 'DiagnosticReport', 'Observation'];
definitions.ResourceList = { oneOf: resourceTypes.map((type) => ({ $ref: `#/definitions/${type}` })) };
const ajv = new Ajv({ strict: false, unicodeRegExp: false, validateSchema: false });
const matchesSchema = ajv.compile({ $ref: '#/definitions/Bundle', definitions });
const fhir = new fhirPackage.Fhir();
const router = new FhirRouter();
let state;

function resetState() {
  state = { repository: new MemoryRepository(), messages: [], transactions: [] };
}

/** Return the errors of each of the three validators. */
function validateBundle(bundle) {
  const errors = { medplum: [], fhir: [], schema: matchesSchema(bundle) ? [] : matchesSchema.errors };
  for (const resource of [bundle, ...bundle.entry.map((entry) => entry.resource)]) {
    try {
      core.validateResource(resource);
    } catch (error) {
      errors.medplum.push(error.message);
    }
    const { messages } = fhir.validate(resource, { errorOnUnexpected: true });
    errors.fhir.push(...messages.filter(({ severity }) => ['error', 'fatal'].includes(severity)));
  }
  return errors;
}

async function handleRequest(request) {
  const body = request.headers['content-length'] > 0 ? await json(request) : undefined;
  if (request.url === '/reset') return [200, resetState() ?? {}];
  if (request.url === '/messages') return [200, state.messages];
  if (request.url === '/transactions') return [200, state.transactions];
  if (request.url === '/validate') return [200, validateBundle(body)];
  if (body) state.transactions.push(structuredClone(body));
  const path = request.url.replace(/^\/fhir\/?/, '/');
  const fhirRequest = makeSimpleRequest(request.method, path, body);
  const [outcome, resource] = await router.handleRequest(fhirRequest, state.repository);
  return [core.getStatus(outcome), resource ?? outcome];
}

function acceptMllp(socket) {
  const connection = new Hl7Connection(socket);
  connection.addEventListener('message', ({ message }) => {
    state.messages.push(message.toString());
    connection.send(message.buildAck());
  });
}

resetState();
net.createServer(acceptMllp).listen(mllpPort, '127.0.0.1');
tls.createServer({ cert, key, ca, requestCert: true }, acceptMllp).listen(tlsPort, '127.0.0.1');
http
  .createServer(async (request, response) => {
    const [status, body] = await handleRequest(request);
    response.writeHead(status, { 'Content-Type': 'application/fhir+json' });
    response.end(JSON.stringify(body));
  })
  .listen(httpPort, '127.0.0.1');
