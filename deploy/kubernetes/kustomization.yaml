apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stagewise
resources: [stagewise.yaml]
images: # Where you have pushed them.
  - { name: stagewise-cuda, newName: registry.example.com/stagewise-cuda, newTag: latest }
  - { name: stagewise-router, newName: registry.example.com/stagewise-router, newTag: latest }
