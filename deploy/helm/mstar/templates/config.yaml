{{- with .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $.Release.Name | quote }}
data:
  config.yaml: |
    {{- toYaml . | nindent 4 }}
{{- end }}
