{{/* Takes the root context and a component's name. */}}
{{- define "mstar.labels" -}}
{app.kubernetes.io/name: mstar, app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{/* Changes with anything that may change the model's card. */}}
{{- define "mstar.revision" -}}
{{ pick .Values "image" "model" "args" "config" "env" "gpus" | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "mstar.dynamoNamespace" -}}
{{ printf "%s/%s" .Release.Namespace .Release.Name | sha256sum | trunc 8 | printf "mstar-%s" }}
{{- end }}

{{- define "mstar.dynamoEnv" -}}
- {name: ETCD_ENDPOINTS, value: {{ .Values.dynamo.etcdEndpoints | default (printf "http://%s-etcd:2379" .Release.Name) | quote }}}
- {name: DYN_DISCOVERY_BACKEND, value: etcd}
- {name: DYN_REQUEST_PLANE, value: tcp}
- {name: DYN_EVENT_PLANE, value: zmq}
- {name: DYN_TCP_MAX_MESSAGE_SIZE, value: "134217728"}
{{- end }}

{{- define "mstar.pod" -}}
# The pause before SIGTERM, 30 s for open requests, and time to exit.
terminationGracePeriodSeconds: 50
enableServiceLinks: false
automountServiceAccountToken: false
securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "mstar.rollout" -}}
# An old pod leaves only once a new one has been ready for long enough to get requests.
minReadySeconds: 10
strategy:
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
{{- end }}

{{- define "mstar.drain" -}}
lifecycle:
  # Lets the Service stop sending requests first.
  preStop:
    exec: {command: [sleep, "5"]}
{{- end }}
